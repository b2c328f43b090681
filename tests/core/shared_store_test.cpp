// The store of decoded images: its bound, and that no reader sees half an entry.
#include "core/memory/shared_store.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <vector>

namespace fastcollate::test {
namespace {

TEST_CASE("an entry is found only once it is published") {
  SharedStore store(SharedStore::kLeastBytes);
  char* room = store.claim({1, 2}, 3);
  REQUIRE(room);
  std::memcpy(room, "abc", 3);
  CHECK(!store.find({1, 2}).data());
  store.publish(room);
  CHECK((store.find({1, 2}) == "abc"));
  CHECK(!store.find({1, 3}).data());
  CHECK(!store.claim({5, 5}, SharedStore::kLeastBytes));
}

TEST_CASE("writers that race fill a store no further than its size") {
  constexpr size_t kBytes = size_t{1} << 20, kEntry = 5000;
  SharedStore store(kBytes);
  std::atomic<int> torn{0};
  const auto work = [&] {
    for (uint64_t number = 0; number < 400; ++number) {
      const SharedStore::Key key{number * 7919, number};
      const auto value = static_cast<char>(number);
      if (const std::string_view found = store.find(key); found.data()) {
        torn += static_cast<size_t>(std::count(found.begin(), found.end(), value)) != kEntry;
      } else if (char* room = store.claim(key, kEntry)) {
        std::memset(room, value, kEntry);
        store.publish(room);
      }
    }
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back(work);
  for (std::thread& thread : threads) thread.join();
  CHECK(torn == 0);
  CHECK(store.used() <= kBytes);
  CHECK(store.used() > kBytes * 9 / 10);
}

}  // namespace
}  // namespace fastcollate::test
