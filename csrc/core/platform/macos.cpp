// Shared files are POSIX shared memory, unlinked at once. With no name and no /proc, a file can
// only be handed over: a thread of its owner sends the descriptor to whoever asks on a Unix socket.
//
// The socket is named by the owner's pid, in a directory that is closed to other users. An owner
// that is killed cannot remove it, so whoever finds that it has ended does.
//
// FASTCOLLATE_POSIX_SHM selects this file on Linux too, for its tests.
#if !defined(_WIN32) && (!defined(__linux__) || defined(FASTCOLLATE_POSIX_SHM))

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>

#include "core/platform/posix.h"

namespace fastcollate::platform {
namespace {

// By descriptor, the identity of each open file, or 0. Having no lock, it cannot hinder a fork.
constexpr size_t kMostDescriptors = 1 << 16;
std::atomic<uint64_t> identities[kMostDescriptors];

// Seconds that a process may take to ask or to answer. A stopped one never would.
constexpr int kPatience = 30;

struct Server {
  // An answer takes two descriptors. These are set aside for it, in case the process runs out.
  void hold_spares(int any) {
    for (auto& spare : spares) {
      if (spare < 0) spare = fcntl(any, F_DUPFD_CLOEXEC, 0);
    }
  }

  void free_spare(int which) { close(spares[which].exchange(-1)); }

  std::mutex starting;
  std::atomic<int> listener{-1};
  std::atomic<int> spares[2] = {-1, -1};
};

Server* server = [] {
  on_fork(nullptr, nullptr, [] {
    if (server->listener < 0 && server->starting.try_lock()) return server->starting.unlock();
    close(server->listener);
    server->free_spare(0);
    server->free_spare(1);
    server = new Server;
    for (size_t fd = 0; fd < kMostDescriptors; ++fd) {  // the child needs only the mappings
      if (identities[fd] && identities[fd].exchange(0)) close(static_cast<int>(fd));
    }
  });
  return new Server;
}();

int closed_on_exec(int fd) {
  if (fd >= 0) fcntl(fd, F_SETFD, FD_CLOEXEC);
  return fd;
}

std::string directory() { return "/tmp/fastcollate-" + std::to_string(geteuid()); }

struct SocketName : sockaddr_un {
  explicit SocketName(int64_t pid) : sockaddr_un{} {
    sun_family = AF_UNIX;
    (directory() + "/" + std::to_string(pid)).copy(sun_path, sizeof sun_path - 1);
  }

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(this); }
};

bool remove_socket_if_ended(int64_t pid) {
  if (!has_ended(pid)) return false;
  unlink(SocketName(pid).sun_path);
  return true;
}

void prepare_directory() {
  const std::string path = directory();
  mkdir(path.c_str(), S_IRWXU);
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) fail(errno, path.c_str());
  if (status.st_uid != geteuid() || status.st_mode != (S_IFDIR | S_IRWXU)) {
    fail(EPERM, path.c_str());
  }
  DIR* listing = opendir(path.c_str());
  if (!listing) fail(errno, path.c_str());
  while (const dirent* entry = readdir(listing)) {
    if (const int pid = std::atoi(entry->d_name); pid > 0) remove_socket_if_ended(pid);
  }
  closedir(listing);
}

// One byte, and with it one descriptor.
struct Reply : msghdr {
  Reply() : msghdr{} {
    msg_iov = &part;
    msg_iovlen = 1;
    msg_control = control;
    msg_controllen = sizeof control;
  }
  Reply(const Reply&) = delete;

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

bool is_own_file(const FileAddress& address) {
  return address.identity != 0 && address.handle < kMostDescriptors &&
         identities[address.handle] == address.identity;
}

// Makes each call on the socket give up after a second.
bool limit_waits(int socket) {
  const timeval second{1, 0};
  return setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &second, sizeof second) == 0 &&
         setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &second, sizeof second) == 0;
}

// Repeats such a call. It counts seconds waited, so stopping and continuing a whole job costs one.
template <class Call>
ssize_t patiently(const Call& call) {
  for (int waited = 0; waited < kPatience; waited += errno == EAGAIN) {
    if (const ssize_t result = call(); result >= 0 || (errno != EINTR && errno != EAGAIN)) {
      return result;
    }
  }
  errno = ETIMEDOUT;
  return -1;
}

void answer(int connection) {
  FileAddress asked;
  const auto ask = [&] { return recv(connection, &asked, sizeof asked, MSG_WAITALL); };
  if (!limit_waits(connection) || patiently(ask) != sizeof asked) return;
  if (!is_own_file(asked)) return;
  server->free_spare(1);
  const Descriptor file{fcntl(static_cast<int>(asked.handle), F_DUPFD_CLOEXEC, 0)};
  if (file.fd < 0 || !is_own_file(asked)) return;  // it may have been closed meanwhile

  Reply reply;
  cmsghdr* header = CMSG_FIRSTHDR(&reply);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  std::memcpy(CMSG_DATA(header), &file.fd, sizeof(int));
  sendmsg(connection, &reply, MSG_NOSIGNAL);
}

[[noreturn]] void serve(int listener) {
  while (true) {
    server->hold_spares(listener);
    pollfd caller{listener, POLLIN, 0};
    if (poll(&caller, 1, -1) < 1) continue;
    server->free_spare(0);
    const Descriptor connection{closed_on_exec(accept(listener, nullptr, nullptr))};
    if (connection.fd < 0) {  // out of descriptors, perhaps not for long
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      continue;
    }
    answer(connection.fd);
    shutdown(connection.fd, SHUT_RDWR);  // a child that was forked meanwhile has it open too
  }
}

void start_server() {
  const std::lock_guard lock(server->starting);
  if (server->listener >= 0) return;
  prepare_directory();
  const SocketName name(process_id());
  unlink(name.sun_path);
  Descriptor listener{closed_on_exec(socket(AF_UNIX, SOCK_STREAM, 0))};
  if (listener.fd < 0 || bind(listener.fd, name.address(), sizeof(sockaddr_un)) != 0 ||
      listen(listener.fd, SOMAXCONN) != 0) {
    fail(errno, name.sun_path);
  }
  server->hold_spares(listener.fd);
  if (!start_thread([fd = listener.fd] { serve(fd); })) {
    server->free_spare(0);
    server->free_spare(1);
    fail(EAGAIN, "pthread_create");
  }
  server->listener = std::exchange(listener.fd, -1);
  std::atexit([] { unlink(SocketName(process_id()).sun_path); });
}

int ask_for(const FileAddress& address) {
  const SocketName name(address.pid);
  const Descriptor owner{closed_on_exec(socket(AF_UNIX, SOCK_STREAM, 0))};
  Reply reply;
  if (owner.fd < 0 || !limit_waits(owner.fd) ||
      patiently([&] { return connect(owner.fd, name.address(), sizeof(sockaddr_un)); }) < 0 ||
      patiently([&] { return send(owner.fd, &address, sizeof address, MSG_NOSIGNAL); }) < 0 ||
      patiently([&] { return recvmsg(owner.fd, &reply, 0); }) < 0) {
    fail(errno, name.sun_path);
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&reply);
  if (!header || header->cmsg_type != SCM_RIGHTS || header->cmsg_len != CMSG_LEN(sizeof(int))) {
    fail(reply.msg_flags & MSG_CTRUNC ? EMFILE : ENOENT, "open");
  }
  int fd;
  std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  return closed_on_exec(fd);
}

}  // namespace

size_t cache_size() { return kTypicalCache; }
void populate(char* data, size_t bytes) { touch(data, bytes); }
bool set_inherited(char*, size_t, bool) { return false; }

bool can_share_files() { return sharing_works(); }

// The pages are backed by swap, so there is nothing to reserve.
char* create_shared(size_t bytes, FileAddress& address, const char* purpose, size_t) {
  start_server();
  const uint64_t identity = new_identity();
  char name[31];  // the most that macOS takes
  std::snprintf(name, sizeof name, "/%.11s%x-%x", purpose, static_cast<unsigned>(process_id()),
                static_cast<unsigned>(identity));
  Descriptor file{shm_open(name, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR)};
  if (file.fd < 0) fail(errno, "shm_open");
  shm_unlink(name);
  if (static_cast<size_t>(file.fd) >= kMostDescriptors) fail(EMFILE, "shm_open");
  if (ftruncate(file.fd, static_cast<off_t>(bytes)) != 0) fail(errno, "ftruncate");
  char* data = map_file(file.fd, bytes);
  identities[file.fd] = identity;
  address = {process_id(), static_cast<uint64_t>(std::exchange(file.fd, -1)), identity};
  return data;
}

void reserve_shared(const FileAddress&, size_t, size_t) {}
void discard_shared(char*, size_t) {}

void close_shared(const FileAddress& address) {
  if (address.pid != process_id()) return;  // the fork has closed it
  identities[address.handle] = 0;
  close(static_cast<int>(address.handle));
}

char* open_shared(const FileAddress& address, size_t bytes) {
  const Descriptor file{ask_for(address)};
  struct stat status{};
  if (fstat(file.fd, &status) != 0) fail(errno, "fstat");
  if (static_cast<size_t>(status.st_size) != bytes) fail(ENOENT, "open");
  return map_file(file.fd, bytes);
}

void map_pages(char*, size_t) {}

char* map_again(const FileAddress& address, char*, size_t bytes) {
  return open_shared(address, bytes);
}

// Asking the owner would mean waiting for it.
bool is_open(const FileAddress& address) {
  return address.pid == process_id() ? is_own_file(address) : !remove_socket_if_ended(address.pid);
}

}  // namespace fastcollate::platform

#endif
