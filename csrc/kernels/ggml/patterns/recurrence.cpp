// The recurrent layers whose state we hold. RecurrentGraph has found them.
#include "ggml/patterns/patterns.h"

namespace echodraft::kernels {

bool plan_recurrent_layer(Planner& planner) {
    if (!planner.context.memory->recurrent.runs(planner.next())) return false;
    const ggml::Tensor& node = planner.take();
    planner.add_step([&node, workers = planner.workers](Binding& binding) {
        const KernelControl& control = *binding.context.control;
        RecurrentGraph& recurrent = binding.context.memory->recurrent;
        binding.schedule.add(recurrent.job_for(node, control.kernels, control.pass.entries, workers));
    });
    return true;
}

}  // namespace echodraft::kernels
