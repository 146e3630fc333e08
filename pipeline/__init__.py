"""The config models, the job runner and the command line. The library never imports this."""
