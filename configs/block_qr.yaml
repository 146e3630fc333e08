# The R factor of a matrix of any shape, tiled along both axes. To generate the input:
#   dimred example dense -o demo/dense.zarr --rows 100000 --columns 200
task: qr
input: ../demo/dense.zarr
method: {name: block, tile_size: 100}
mode: r
output: ../demo/block_qr.zarr
