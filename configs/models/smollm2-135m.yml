# The architecture of HuggingFaceTB/SmolLM2-135M and of its Instruct version.
base_emb_dim: 576
base_mlp_dim: 1536
base_num_query_heads: 9
base_num_kv_heads: 3
head_dim: 64
base_num_decoder_layers: 30
vocab_size: 49_152
logits_via_embedding: true
normalize_embedding_logits: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 100_000
