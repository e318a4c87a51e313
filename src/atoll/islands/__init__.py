"""Islands are separate runs that average their weight changes now and then, through a server called the syncer.

The method is Streaming DiLoCo (Douillard et al. 2025). The weights are split into *fragments*. After each step, an
island sends its change to one fragment, its *contribution*. Once the syncer has enough contributions to a fragment, it
closes a *round*: it averages them, and updates the global weights Θ. Each island then mixes Θ into its own weights θ.

`diloco.py` is an island's side of this, and `syncer.py` is the server's.
"""
