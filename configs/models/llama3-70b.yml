# The architecture of Llama 3 with 70 billion parameters.
base_emb_dim: 8192
base_mlp_dim: 28_672
base_num_query_heads: 64
base_num_kv_heads: 8
head_dim: 128
base_num_decoder_layers: 80
vocab_size: 128_256
logits_via_embedding: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 500_000
