// Stands in for nccl.cpp in a build without NCCL.
#include "comm/transport.h"

namespace ferry::comm {

std::unique_ptr<Transport> make_nccl(const GroupState& /*group*/) {
  throw Error("this ferry was built without NCCL; install it and build ferry again, or use cpu devices");
}

}  // namespace ferry::comm
