"""The built-in neural networks.

A network in `registry.NETS` is constructed as `Network(shape, classes, width, depth, embedding=0, dropout=0.0)`:

    shape       The shape of one sample.
    classes     The number of classes. The label `classes` is the null label.
    width       The base number of hidden units or channels.
    depth       The number of blocks, in total or for each resolution.
    embedding   The size E of a condition embedding that replaces the class label, or 0 for class labels.
    dropout     The probability of `append_dropout`. It is passed only if it is not 0.

Its `forward(x, t, y)` takes `x`, (N, *shape), times `t`, (N,) or (1,), and labels `y`, (N,), or embeddings, (N, E), and
returns (N, *shape). Its class attributes are `default_width`, `default_depth` and `sample_ndim`, which is the required
`len(shape)`, or None for any shape.

Stored results depend on three kinds of names here, which must not change: class, method and attribute names. They are
hashed by `compute_fingerprint` if a user's callable holds a network, and attribute names are also checkpoint keys. The
order in which layers are constructed must not change either, because it determines their initial weights.
"""
