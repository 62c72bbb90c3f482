"""Programs: graphs of catalogue ops, which are traced, differentiated, decomposed and run."""
