#include "transport/zmq_api.h"

#include "transport/library.h"

namespace horosign::zmq {

Api::Api(const std::string& path) {
  const Library library(path, RTLD_NOLOAD);
  library.find(version, "zmq_version");
  library.find(strerror, "zmq_strerror");
  library.find(ctx_new, "zmq_ctx_new");
  library.find(ctx_term, "zmq_ctx_term");
  library.find(socket, "zmq_socket");
  library.find(close, "zmq_close");
  library.find(setsockopt, "zmq_setsockopt");
  library.find(getsockopt, "zmq_getsockopt");
  library.find(bind, "zmq_bind");
  library.find(connect, "zmq_connect");
  library.find(disconnect, "zmq_disconnect");
  library.find(socket_monitor, "zmq_socket_monitor");
  library.find(send, "zmq_send");
  library.find(msg_init, "zmq_msg_init");
  library.find(msg_init_data, "zmq_msg_init_data");
  library.find(msg_send, "zmq_msg_send");
  library.find(msg_recv, "zmq_msg_recv");
  library.find(msg_close, "zmq_msg_close");
  library.find(msg_data, "zmq_msg_data");
  library.find(msg_size, "zmq_msg_size");
  library.find(msg_more, "zmq_msg_more");
  library.find(z85_encode, "zmq_z85_encode");
  library.find(curve_public, "zmq_curve_public");
  library.find(z85_decode, "zmq_z85_decode");
  int major = 0, minor = 0, patch = 0;
  version(&major, &minor, &patch);
  if (major != 4 || minor < 3) {
    throw std::runtime_error("pyzmq brings libzmq " + std::to_string(major) + "." +
                             std::to_string(minor) + ", but horosign needs 4.3 or a later 4.x; " +
                             "install pyzmq from its wheel");
  }
}

}  // namespace horosign::zmq
