"""From a group of ops to the loops that compute it.

`lowering` writes each op as an expression of one element. `halos` finds what a rank lacks, and `regions` cuts
its share into boxes in which every read is a plain strided one. `loops` arranges a box's loop nest, which
`llvm` and `cuda` print. `fused` is the Call that runs it all.
"""
