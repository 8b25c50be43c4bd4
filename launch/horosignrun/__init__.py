"""horosignrun: starts a job's ranks through mpirun. It imports neither torch nor horosign."""
