"""Reports: the files of a run, and what is made of them afterwards."""
