# The architecture of Llama 3.2 with 1 billion parameters.
base_emb_dim: 2048
base_mlp_dim: 8192
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 64
base_num_decoder_layers: 16
vocab_size: 128_256
logits_via_embedding: true
normalize_embedding_logits: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 500_000
rope_type: llama3.1
rope_scaling_factor: 32.0
