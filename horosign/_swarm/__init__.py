"""`hs.Swarm`: sites that train one model through a store.

docs/maintainers/swarm-store.md has the format.
"""
