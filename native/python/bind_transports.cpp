#include <nanobind/stl/vector.h>

#include "python/transports.hpp"

namespace ferry::python {

static std::vector<Transport> all_transports() {
  std::vector<Transport> all;
  for (const CopyBackend* backend : copy_backends()) all.push_back(&backend->info);
  for (const StreamType* stream : stream_types()) all.push_back(&stream->info);
  return all;
}

void bind_transports(nb::module_& module) {
  module.def("transports", [] {
    constexpr const char* kReaches[] = {"host", "address", "upgrade"};
    nb::list rows;
    for (Transport each : all_transports()) {
      const StreamType* stream = stream_type_with(each->bit);
      const char* kind = stream ? kReaches[static_cast<int>(stream->reach)] : "copy";
      rows.append(nb::make_tuple(each->name, each->bit, kind, each->automatic));
    }
    return rows;
  });

  nb::class_<Target>(module, "Target")
      .def(
          "__init__",
          [](Target* self, int stream, std::pair<std::string, uint16_t> endpoint,
             nb::bytes listener, std::string own_address, std::string name,
             std::optional<nb::bytes> secret,
             std::vector<std::pair<std::string, uint16_t>> others) {
            Hello hello{.owner = Decoder(as_string(listener)).get<Token>()};
            if (!stream_type_with(stream)) throw Error(Code::kInvalid, "no stream has this bit");
            new (self) Target{stream_type_with(stream),
                              {endpoint.first, endpoint.second},
                              hello,
                              std::move(own_address),
                              std::move(name)};
            for (auto& [ip, port] : others) self->others.push_back({ip, port});
            if (std::optional<RegionKey> key = secret_from(secret)) {
              self->hello.credential = Credential::kTicket;
              self->hello.credential_id = key->id;
              self->secret = key->secret;
            }
          },
          "stream"_a, "endpoint"_a, "listener"_a, "own_address"_a, "name"_a, "secret"_a.none(),
          "others"_a = nb::tuple());
}

}  // namespace ferry::python
