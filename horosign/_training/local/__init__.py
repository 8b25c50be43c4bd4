"""`hs.Local`: how the ballots of horosign/_outer travel between ranks, and when."""
