"""Applies rules to a fixpoint, each rewrite as a transaction that can be undone.

There are two kinds of pass. One that *canonicalizes* moves towards a canonical form, so its rewrites are always kept.
A *cost-guarded* one keeps a rewrite only if the estimated cost falls. The cost is a function of the graph and cannot
fall for ever, so no iteration needs a cap.

Take `merge_siblings`, which is cost-guarded and enables the pass "shuffles", on two projections of one input:

    q = Reshape(x @ Wq)    k = Reshape(x @ Wk)              the rule matches at its *root*, the first MatMul
    a, b = Split(x @ W)    q = Reshape(a)    k = Reshape(b)    1. its replacement is wired in, and dead nodes go
    q, k = Split(Reshape(x @ W))                            2. *follow-ups* run on the nodes that this affected
                                                            3. the cost and the invariants are checked

The follow-ups are the canonicalizing rules and those of the enabled passes. Each is a transaction nested in the first,
which is called *top-level*. If step 3 objects, the journal undoes all of it. Otherwise the rewrite is committed,
and the affected nodes go to the front of the worklist.

    driver        runs a stage: bulk work, then sweeps until one changes nothing
    transactions  tries one rule on one node
    edits         wires a replacement in, and reads from the journal what that affected
    worklist      the nodes to visit, and the rules for each operator
    limits        fuel and banned rewrites, which find and avoid a wrong one
    outcome       what a run reports, and the trace of its steps
"""

from onnxopt.passes.engine.driver import Engine
from onnxopt.passes.engine.outcome import BulkStep, NodeLabel, Outcome, RefusalStep, RewriteKey, RewriteStep, Step

__all__ = ["BulkStep", "Engine", "NodeLabel", "Outcome", "RefusalStep", "RewriteKey", "RewriteStep", "Step"]
