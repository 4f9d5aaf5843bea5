#include "rma/board.hpp"

#include <algorithm>

namespace ferry {
namespace {

constexpr size_t kMaxNoteBytes = 2 * KiB;

std::string checked(std::string description) {
  if (description.size() > kMaxDescriptionBytes) {
    throw Error(Code::kInvalid, "the names and shapes take more than 64 MiB to describe");
  }
  return description;
}

}  // namespace

Board::Board(std::string description) : description_(checked(std::move(description))) {}

void Board::post(std::string description) {
  {
    std::lock_guard lock(mutex_);
    description_ = checked(std::move(description));
    ++sequence_;
  }
  wake_watchers();
}

uint64_t Board::sequence() {
  std::lock_guard lock(mutex_);
  return sequence_;
}

std::pair<uint64_t, std::string> Board::read() {
  std::lock_guard lock(mutex_);
  return {sequence_, description_};
}

void Board::watch(const std::shared_ptr<Connection>& watcher) {
  std::lock_guard lock(mutex_);
  std::erase_if(watchers_, [](const auto& entry) { return entry.second.expired(); });
  watchers_[watcher.get()] = watcher;
}

void Board::wake_watchers() {
  std::unique_lock lock(mutex_);
  auto watchers = std::exchange(watchers_, {});
  lock.unlock();
  for (const auto& [_, weak] : watchers) {
    if (auto watcher = weak.lock()) watcher->notify();
  }
}

void Board::leave_note(const Connection& reader, std::string text) {
  if (text.size() > kMaxNoteBytes) throw Error(Code::kInvalid, "a note holds at most 2 KiB");
  std::lock_guard lock(mutex_);
  if (text.empty()) return static_cast<void>(notes_.erase(&reader));
  Entry& entry = notes_[&reader];
  if (entry.text != text) entry = {std::move(text), ++last_place_};
  entry.renewed = now();
}

std::vector<Board::Note> Board::notes() {
  std::lock_guard lock(mutex_);
  std::map<uint64_t, const Entry*> by_place;
  for (const auto& [_, entry] : notes_) by_place[entry.place] = &entry;
  std::vector<Note> notes;
  for (Instant time = now(); const auto& [_, entry] : by_place) {
    auto age = std::chrono::duration_cast<std::chrono::milliseconds>(time - entry->renewed);
    notes.push_back({entry->text, static_cast<uint64_t>(age.count())});
  }
  return notes;
}

std::string Board::encode(const std::vector<Note>& notes) {
  std::string encoded;
  for (Encoder out(encoded); const Note& note : notes) {
    out.put(note.age_ms);
    out.put_list<char>(note.text);
  }
  return encoded;
}

std::vector<Board::Note> Board::decode(std::string_view encoded) {
  std::vector<Note> notes;
  for (Decoder in(encoded); !in.rest().empty();) {
    Note& note = notes.emplace_back();
    note.age_ms = in.get<uint64_t>();
    in.get_list(note.text);
  }
  return notes;
}

}  // namespace ferry
