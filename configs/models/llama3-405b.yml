# The architecture of Llama 3.1 with 405 billion parameters, without its RoPE scaling, as in MaxText.
base_emb_dim: 16_384
base_mlp_dim: 53_248
base_num_query_heads: 128
base_num_kv_heads: 8
head_dim: 128
base_num_decoder_layers: 126
vocab_size: 128_256
logits_via_embedding: false
normalization_layer_epsilon: 1e-5
rope_max_timescale: 500_000
