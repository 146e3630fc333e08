# The QR factorization of a tall matrix. With `mode: r`, only R. To generate the input:
#   dimred example dense -o demo/dense.zarr --rows 100000 --columns 200
task: qr
input: ../demo/dense.zarr
method: tsqr
output: ../demo/tsqr.zarr
