"""The back end "horosign" of torch.distributed, by which a framework needs no second network."""
