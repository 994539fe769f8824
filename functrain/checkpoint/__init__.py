"""A run's checkpoints: what a resume, a commit and a look-up decide, and carrying that out.

    catalog ─▶ Facts ─▶ resume_plan, retention, lookup ─▶ a plan or a refusal ─▶ checkpointer

The deciding files have no files, clock or torch, and are tested from tables.
"""
