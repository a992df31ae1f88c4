// Records on disk: what is found again, what is a miss, and the upkeep of a folder.
#include "faltung/store.hpp"

#include <sys/resource.h>
#include <sys/stat.h>

#include <fstream>
#include <thread>

#include "store/base64.hpp"
#include "support/expectations.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::SizeIs;

std::string read(const Path& path) { return read_whole(path, 1U << 30U).value_or("missing"); }

KernelKey kernel(int number) { return {"compiler 1", "kernel", std::to_string(number)}; }

class StoreTest : public ScriptedTest {
 protected:
  StoreTest() { script = {{"favoured", 30}, {"fast", 10}}; }

  Store store() const { return Store(settings.store); }
  // Whether a new process has to tune the problem. Either way it must get the right pick.
  bool misses(const Problem& problem = shape(8)) {
    start();
    EXPECT_EQ(call(problem), "fast");
    return statistics().tunings > 0;
  }

  Telemetry telemetry;
  ScratchFolder other;
};

TEST(Base64, MatchesTheStandard) {
  for (const auto& [bytes, text] : {std::pair("", ""),
                                    {"f", "Zg=="},
                                    {"fo", "Zm8="},
                                    {"foobar", "Zm9vYmFy"},
                                    {"\xff\xfe\xfd", "//79"}}) {
    EXPECT_EQ(to_base64(bytes), text);
    EXPECT_EQ(from_base64(text), bytes);
  }
  EXPECT_THROW(from_base64("Zg*="), Error);
}

// These files were written by the first release. They must never change.
TEST_F(StoreTest, OpensVersionOneAsAFolderAndAsAnExport) {
  for (const char* name : {"/store-v1", "/store-v1.jsonl"}) {
    settings.store = {.folder = "", .read_only = {std::string(FALTUNG_FIXTURES) + name}};
    // Timing would pick another, and so would the cost model.
    script = {{"favoured", 1}, {"vendor:wrong", 1}, {"vendor:half", 90, 4096}, {"spare", 80}};
    start();
    EXPECT_EQ(call(shape(8)), "vendor:half");
    EXPECT_EQ(call(shape(9)), "vendor:half");
    EXPECT_EQ(call({.workspace_per_call = 0}), "spare");
    const std::vector<Candidate> found = find();
    EXPECT_EQ(statistics().tunings, 0U);
    ASSERT_THAT(found, SizeIs(4));
    EXPECT_EQ(found[0].seconds, 10e-6);
    EXPECT_EQ(found[0].workspace_bytes, 4096U);
    EXPECT_THAT(found[3].reason, HasSubstr("failed the check"));
    EXPECT_EQ(device->engine_context->store_cache.find(kernel(1)), std::string("\0\xff binary", 9));
    EXPECT_THAT(store().list(), SizeIs(2));
  }
}

TEST_F(StoreTest, EveryCutAndEveryChangedByteIsUnreadable) {
  call();
  const std::string text = read(store().list().at(0).path);
  ASSERT_TRUE(std::holds_alternative<Ranking>(decode(text)));
  for (std::size_t at = 0; at + 1 < text.size(); ++at) {
    std::string changed = text;
    changed[at] ^= 1;
    ASSERT_TRUE(std::holds_alternative<Unreadable>(decode(changed))) << changed;
    ASSERT_TRUE(std::holds_alternative<Unreadable>(decode(text.substr(0, at)))) << at;
  }
}

TEST_F(StoreTest, ABadRecordIsAMissThatIsLoggedAndMended) {
  call(shape(800));
  const std::string foreign = read(store().list().at(0).path);
  store().clear();
  call();
  const std::string path = store().list().at(0).path;
  std::string newer = read(path);
  newer.replace(newer.find("\"format\":1"), 10, "\"format\":2");
  for (const std::string& text :
       {std::string(), foreign, newer, newer.substr(0, 99), std::string(200'000, '['),
        std::string("[1]"), std::string("\0\xff", 2), encode(StoredKernel{kernel(1), "x"})}) {
    write_whole(path, text);
    EXPECT_EQ(store().list().at(0).kind, StoredRecord::Kind::unreadable);
    EXPECT_TRUE(misses());
    EXPECT_THAT(log(), HasSubstr("ignoring " + path));
    EXPECT_FALSE(misses());
  }
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(misses());
}

TEST_F(StoreTest, ASoundRecordThatNamesUnknownCandidatesIsAMiss) {
  call();
  const std::string path = store().list().at(0).path;
  Ranking ranking = std::get<Ranking>(decode(read(path)));
  ranking.candidates[0].algorithm = "gone";
  ranking.candidates[1].config = "((";
  write_whole(path, encode(ranking));
  EXPECT_TRUE(misses());
}

TEST_F(StoreTest, AFolderThatCannotBeWrittenCostsOnlySpeed) {
  std::ofstream(other / "file") << "in the way";
  settings.store.folder = other / "file/store";
  EXPECT_TRUE(misses());
  EXPECT_THAT(log(), HasSubstr("cannot write"));
  call();
  EXPECT_EQ(statistics().tunings, 1U);
}

TEST_F(StoreTest, AFullDiskKeepsTheOldRecordAndLeavesNoLitter) {
  StoreCache store_cache(settings.store, telemetry);
  store_cache.keep(kernel(1), "old");
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tiny{10, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &tiny);
  store_cache.keep(kernel(1), "new");
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_EQ(store_cache.find(kernel(1)), "old");
  EXPECT_THAT(StoreTier(folder.path()).items(), SizeIs(1));
}

TEST_F(StoreTest, ReadOnlyLayersServeButNeverChange) {
  call();
  EXPECT_EQ(store().export_to(other / "shipped").records, 1U);
  for (const std::string& layer : {folder.path(), other / "shipped"}) {
    settings.store = {.folder = other / "user", .read_only = {other / "absent", layer}};
    EXPECT_FALSE(misses());
    EXPECT_THAT(log(), HasSubstr("absent does not exist"));
    EXPECT_FALSE(misses(shape(9)));
    EXPECT_TRUE(misses(shape(800)));
    EXPECT_EQ(store().clear(), 1U);
    EXPECT_THAT(store().list(), SizeIs(1));
  }
}

TEST_F(StoreTest, TheUsersRecordGoesBeforeAShippedOne) {
  call();
  store().export_to(other / "shipped");
  store().clear();
  script[0].microseconds = 1;
  start();
  call();
  settings.store.read_only = {other / "shipped"};
  start();
  EXPECT_EQ(call(), "favoured");
}

TEST_F(StoreTest, ImportTakesWhatIsSoundAndCountsTheRest) {
  call();
  call(shape(800));
  StoreCache(settings.store, telemetry).keep(kernel(1), "binary");
  store().export_to(other / "all");
  const std::string all = read(other / "all");
  const auto imported = [&](const std::string& text) {
    store().clear();
    write_whole(other / "some", text);
    const Store::Transfer transfer = store().import_from(other / "some");
    EXPECT_THAT(store().list(), SizeIs(transfer.records));
    return std::pair<int, int>(transfer.records, transfer.skipped);
  };
  EXPECT_EQ(imported(all.substr(0, all.size() - 9)), std::pair(2, 1));
  EXPECT_EQ(imported(all.substr(0, all.find('\n'))), std::pair(0, 3));
  EXPECT_THAT([&] { imported("hello"); }, is_rejected_with("'hello'", "store export"));
  EXPECT_THAT([&] { imported(R"({"format":2,"kind":"export"})"); }, is_rejected_with("format 2"));
  EXPECT_EQ(imported(all), std::pair(3, 0));
  EXPECT_FALSE(misses());
}

TEST_F(StoreTest, PruneGoesByLastUseAndSparesNewerFormats) {
  StoreCache store_cache(settings.store, telemetry);
  const auto path = [&](int number) { return folder.path() / place_of(kernel(number)); };
  for (int number = 0; number < 6; ++number) {
    store_cache.keep(kernel(number), "binary");
    fs::last_write_time(path(number), fs::file_time_type::clock::now() - std::chrono::days(number));
  }
  write_whole(path(0), "damaged");
  write_whole(path(1), R"({"format":2})");
  store_cache.find(kernel(5));
  EXPECT_EQ(store().prune(3.5), 2U);
  settings.store.max_bytes = std::uint64_t{3} * 4096;
  EXPECT_EQ(store().prune(), 1U);
  for (const int number : {1, 2, 5}) EXPECT_TRUE(fs::exists(path(number))) << number;
}

TEST_F(StoreTest, ClearRemovesOnlyItsOwnFiles) {
  call();
  const Path layer = Path(store().list().at(0).path).parent_path();
  const std::array<Path, 3> foreign{folder / "notes.json", layer / "notes.json",
                                    folder / "rankings-v2"};
  for (const Path& path : foreign) write_whole(path, "mine");
  EXPECT_EQ(store().clear(), 1U);
  for (const Path& path : foreign) EXPECT_EQ(read(path), "mine");
}

TEST_F(StoreTest, StaysWithinItsSizeWhileThreadsWrite) {
  settings.store.max_bytes = std::uint64_t{64} * 4096;
  StoreCache store_cache(settings.store, telemetry);
  {
    std::array<std::jthread, 4> threads;
    for (int first = 0; auto& thread : threads) {
      thread = std::jthread([&, first = first += 100] {
        for (int number = first; number < first + 100; ++number)
          store_cache.keep(kernel(number), "binary");
      });
    }
  }
  EXPECT_THAT(store().list(), SizeIs(testing::AllOf(testing::Gt(32), testing::Le(64))));
}

}  // namespace
}  // namespace faltung::test
