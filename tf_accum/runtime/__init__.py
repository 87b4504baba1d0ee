"""What a step uses while it runs: the places for tensors between loops."""
