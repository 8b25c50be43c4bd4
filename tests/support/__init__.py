"""What the tests of several folders share: ways to start ranks, hosts, and the reference."""
