# A byte-level model that trains on a laptop. Every dimension but the depth divides by 8, for 8 devices.
base_emb_dim: 128
base_mlp_dim: 384
base_num_query_heads: 8
base_num_kv_heads: 8
head_dim: 16
base_num_decoder_layers: 2
vocab_size: 320
