"""How a bucket is cast, exchanged and committed, on the tensors that a schedule hands over."""
