"""`hs.Swarm`: sites that train one model through a store. docs/swarm-store.md has the format."""
