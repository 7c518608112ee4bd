# The architecture of Llama 3.1 with 8 billion parameters.
base_emb_dim: 4096
base_mlp_dim: 14_336
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
base_num_decoder_layers: 32
vocab_size: 128_256
logits_via_embedding: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 500_000
rope_type: llama3.1
rope_scaling_factor: 8.0
