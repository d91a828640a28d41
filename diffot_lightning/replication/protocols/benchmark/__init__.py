"""The benchmark of the default loss: small real shifts, split in two by data set."""
