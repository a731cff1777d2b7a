"""Predicts how a fleet would serve a load, by running the production code on a virtual clock. Start at `simulator`.

The pipeline, routing, the autoscale loop, the reconciler, each worker's jobs and queue, and the pools are the real
ones. Only what takes time is modelled, in `timed`. It needs no vLLM and no running Ray.

May import from planner: nothing.
"""
