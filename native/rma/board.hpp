#pragma once

#include <map>
#include <mutex>
#include <string>

#include "net/connection.hpp"

namespace ferry {

// What a region's owner and its readers tell each other, without waiting for each other. The owner
// posts a description, which readers can watch. Each reader's connection can leave a note.
class Board {
 public:
  struct Note {
    std::string text;
    uint64_t age_ms;  // Since it was last left or renewed.
  };

  explicit Board(std::string description);

  // Each post raises the sequence number, and wakes the watchers.
  void post(std::string description);
  uint64_t sequence();
  std::pair<uint64_t, std::string> read();

  // Has `watcher` polled at the next post, or when the region closes.
  void watch(const std::shared_ptr<Connection>& watcher);
  void wake_watchers();

  // An empty text removes the note. A note that is left unchanged keeps its place in the order.
  void leave_note(const Connection& reader, std::string text);
  // In the order in which they were written.
  std::vector<Note> notes();
  static std::string encode(const std::vector<Note>& notes);
  static std::vector<Note> decode(std::string_view encoded);

  // A local reader leases memory that it has mapped, and the owner then does not reuse it. A lease
  // outlasts its connection, since the reader's copy may too.
  std::atomic<int64_t> leases{0};

 private:
  struct Entry {
    std::string text;
    uint64_t place = 0;
    Instant renewed;
  };

  std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::string description_;
  std::map<const Connection*, std::weak_ptr<Connection>> watchers_;
  std::map<const Connection*, Entry> notes_;
  uint64_t last_place_ = 0;
};

}  // namespace ferry
