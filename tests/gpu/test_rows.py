from tests.kernels.test_rows import (  # noqa: F401
    test_a_layer_norm_and_each_activation,
    test_a_linear_needs_neither_a_norm_nor_a_residual,
    test_a_scaled_embedding_with_positions,
    test_normalize,
    test_rotary_angles,
    test_the_element_wise_ops,
)
