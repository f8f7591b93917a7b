from support import run_python


def test_loading_hlopass_before_jax_leaves_jax_whole_and_quiet():
    out = run_python(
        """
        import os, sys
        os.environ.pop("TF_CPP_MIN_LOG_LEVEL", None)
        os.dup2(1, 2)
        import hlopass.ir
        import jax

        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        total = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
        print(jax.jit(total)(jax.numpy.ones(8)))
        """
    )
    assert out == "[8.]\n"
