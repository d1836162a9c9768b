// Each pattern looks at the planner's next node. If it knows it, it takes that one and any that it can fuse with it,
// adds their steps, and returns true. plan.cpp has the order in which they are tried.
//
// Whether a node is ours or ggml's must not depend on the number of rows, since the two may round differently. What is
// fused with what may.
#pragma once

#include "ggml/plan.h"
#include "ggml/tensors.h"

namespace echodraft::kernels {

bool plan_recurrent_layer(Planner& planner);
bool plan_short_list(Planner& planner);
bool plan_matmul(Planner& planner);
bool plan_encoder_attention(Planner& planner);
bool plan_attention(Planner& planner);
bool plan_chain(Planner& planner);

// Whether plan_matmul takes the node.
bool is_known_matmul(const Planner& planner, const ggml::Tensor& node);
bool is_rotation(const ggml::Tensor& node);
bool can_pack(const ggml::Tensor& weights);
WeightSource source_of(const ggml::Tensor& weights);

// Moves products of the same input next to each other, before memory is laid out, so that they can be one job.
void gather_matmuls(std::span<ggml::Tensor*> nodes);

}  // namespace echodraft::kernels
