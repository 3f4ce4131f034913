"""Puts a model's traffic through a `Compressor`, whatever kind of parallelism it is under.

`register.py` has the table of adapters, and the record of what is registered. `register`,
`cgx run`, `--measure` and the callbacks all go through it. To add a kind of parallelism:

1. Write its adapter, in a file of its own. `fsdp2.py` is the example to follow. Derive from
   `ShardedAdapter` in `sharded.py`, which asks for five things: `find` recognizes a model,
   `watch` notices new ones, `units` describes the parameters, `reroute` hands each of the library's
   collectives to a `Traffic`, and `restore` undoes that. `KIND` and `LIBRARY` name it. A
   `BucketLayout` describes each buffer. If that is cut without regard to layers, list its pieces
   with `cut`, and give the shapes in `named_parameters`, as `fsdp1.py` does.
2. Put any private names that it needs in `_torch_compat/`.
3. Add the class to `ADAPTERS`.

Statistics, checkpoints, the weight cache and the loading of kernels then serve it too. Only DDP
derives from `Adapter` itself, since its buckets come through a hook that users can also register.
"""
