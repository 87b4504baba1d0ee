"""Shows, from a traced graph, which work can be done on some of a batch's rows at a time."""
