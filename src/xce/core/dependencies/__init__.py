"""Job dependencies (bsub -w), evaluated incrementally."""
