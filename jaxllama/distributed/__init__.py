"""A model over many devices and hosts: the mesh, the sharding rules, and launching processes."""
