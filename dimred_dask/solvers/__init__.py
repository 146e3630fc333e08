"""One module for each solver. A solver sees its matrix only as a `MatrixOperator`."""
