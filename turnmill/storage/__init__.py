"""Files on local disks and in buckets, and the lock that gives an output folder one writer."""
