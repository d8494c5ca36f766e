"""`pretrain doctor`: whether a job would work on these nodes, found out without starting its run."""
