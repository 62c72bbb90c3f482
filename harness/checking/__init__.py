"""From a case to a result: the reference, the call, the verdict and its evidence."""
