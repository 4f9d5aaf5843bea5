#include "python/bridge.hpp"

NB_MODULE(_native, module) {
  using namespace ferry::python;
  // A daemon thread or a forked child may rightly hold our objects at exit.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_memory(module);
  bind_torch(module);
  bind_copy(module);
  bind_boxes(module);
  bind_devices(module);
  bind_transports(module);
  bind_rdma(module);
  bind_ucx(module);
  bind_operation(module);
  bind_metrics(module);
  bind_remote(module);
  bind_board(module);
  bind_engine(module);
  bind_messaging(module);
  bind_exchange(module);
  bind_channel_manager(module);
  bind_storage(module);
  bind_slabs(module);
  bind_collectives(module);
  bind_rounds(module);
  bind_compound(module);
  bind_batches(module);
}
