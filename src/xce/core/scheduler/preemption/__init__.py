"""Preemption: chooses running jobs to suspend or requeue, and resumes them later."""
