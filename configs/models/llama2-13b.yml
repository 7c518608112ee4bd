# The architecture of Llama 2 with 13 billion parameters.
base_emb_dim: 5120
base_mlp_dim: 13_824
base_num_query_heads: 40
base_num_kv_heads: 40
head_dim: 128
base_num_decoder_layers: 40
vocab_size: 32_000
logits_via_embedding: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 10_000
