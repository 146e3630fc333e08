"""The stored format of results, their summaries and their exports."""
