# Requires the jobqueue extra, and the same Python environment on every node.
task: pca
input: ../demo/counts.zarr
recipe: scanpy
output: ../demo/counts_on_slurm.zarr
compute:
  workers: 8            # The number of worker processes to request.
  scratch: ../demo      # Must be on a file system that all nodes share.
  scheduler:
    cluster: dask_jobqueue.SLURMCluster
    options:
      cores: 8          # Per Slurm job.
      processes: 4
      memory: 16GB
      walltime: "02:00:00"
      interface: ib0    # The network interface that connects the nodes.
      security: true    # TLS, with certificates generated for this run.
