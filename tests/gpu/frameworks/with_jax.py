import json

import jax
import jax.numpy as jnp

jax.config.update("jax_default_matmul_precision", "highest")
inputs = jax.random.normal(jax.random.key(0), (256, 256))
step = jax.jit(jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(inputs @ w) - 0.5) ** 2)))
weights, losses = jnp.eye(256), []
for _ in range(50):
    loss, gradient = step(weights)
    weights -= gradient
    losses.append(float(loss))
total = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
print(json.dumps({"results": losses, "total": total}))
