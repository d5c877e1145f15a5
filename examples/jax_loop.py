"""With JAX. `tail="fill"` gives every batch one shape, so the step is compiled once.

python examples/jax_loop.py [STORE]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import toy_data

import snugbatch as sb

CAPACITY, WIDTH = 128, 32

data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens(), extras=["segment_ids"])
loader = sb.Loader(data, sb.Packed(CAPACITY, rows=4, overlong="split", tail="fill"))

shapes = {"tokens": (data.max_id + 1, WIDTH), "positions": (CAPACITY, WIDTH), "attention": (3, WIDTH, WIDTH)}
rng = np.random.default_rng(0)
weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def loss_of(weights, input_ids, labels, position_ids, segment_ids):
    hidden = weights["tokens"][input_ids] + weights["positions"][position_ids]
    query, key, value = (hidden[:, :, None] @ matrix for matrix in weights["attention"])
    same_document = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    hidden += jax.nn.dot_product_attention(query, key, value, mask=same_document, is_causal=True)[:, :, 0]
    log_probs, targets = jax.nn.log_softmax(hidden[:, :-1] @ weights["tokens"].T), labels[:, 1:]
    picked = jnp.take_along_axis(log_probs, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    return -jnp.sum(picked, where=targets >= 0) / jnp.maximum(jnp.sum(targets >= 0), 1)


@jax.jit
def train_step(weights, *arrays):
    print("compiling for", arrays[0].shape)
    loss, gradients = jax.value_and_grad(loss_of)(weights, *arrays)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


for epoch in range(2):
    for batch in loader:
        arrays = (batch[key] for key in ("input_ids", "labels", "position_ids", "segment_ids"))
        weights, loss = train_step(weights, *arrays)
        print(f"epoch {epoch}: loss {loss:.3f}")
