#include "formats/mesh_config.h"

#include <inttypes.h>

#include "base/names.h"
#include "base/size.h"
#include "formats/protobuf/proto_text.h"
#include "formats/protobuf/wire.h"
#include "formats/sniff.h"
#include "formats/unicode.h"
#include "mesh/type.h"
#include "proto/mesh.pb-c.h"

typedef struct {
    Ctx *cx;
    Arena *arena, *brief;
    const Meshc__MeshConfig *proto;
    TextPlace file;
    Map meshes; /* By name. */
    MeshConfig *config;
} Reader;

static bool is_blank(const char *text) { return !text || !*text; }

static Loc field_loc(const TextPlace *message, const char *field) {
    return text_place(message, field, 0)->loc;
}

static Status read_dimension(const Reader *r, const TextPlace *place,
                             const Meshc__MeshDimension *proto, MeshDim *out) {
    if (is_blank(proto->name) || same_text(proto->name, UNSHARDED))
        return REFUSE(r->cx, field_loc(place, "name"),
                      "each mesh dimension needs a name, other than \"%s\"", UNSHARDED);
    if (proto->size < 1 || proto->size > MAX_DEVICES)
        return REFUSE(r->cx, field_loc(place, "size"),
                      "the mesh dimension \"%s\" needs a size from 1 to %d", proto->name,
                      MAX_DEVICES);
    *out = (MeshDim){arena_strdup(r->arena, proto->name), (int)proto->size};
    if (!proto->n_shares) return STATUS_OK;
    bool is_sound = proto->n_shares == (size_t)proto->size;
    int *shares = NEW_ARRAY(r->brief, int, out->size);
    for (int i = 0; is_sound && i < out->size; i++) {
        is_sound = proto->shares[i] >= 1 && proto->shares[i] <= MAX_SHARE;
        shares[i] = is_sound ? (int)proto->shares[i] : 0;
    }
    if (!is_sound)
        return REFUSE(r->cx, field_loc(place, "shares"),
                      "the mesh dimension \"%s\" needs %d share%s from 1 to %d, or none",
                      proto->name, out->size, plural(out->size), MAX_SHARE);
    out->shares = shares;
    return STATUS_OK;
}

static Status read_mesh(Reader *r, size_t index) {
    const Meshc__Mesh *proto = r->proto->mesh[index];
    const TextPlace *place = text_place(&r->file, "mesh", index);
    const Loc loc = place->loc;
    const char *name =
        is_blank(proto->name) ? arena_printf(r->brief, "mesh%zu", index) : proto->name;
    if (!proto->n_global_device_ids)
        return REFUSE(r->cx, loc,
                      "the mesh \"%s\" has no devices; list them as global_device_ids: [0, 1]",
                      name);
    if (proto->use_xla_spmd || !is_blank(proto->single_device))
        ctx_notice(r->cx, "%s: %s is TensorFlow's, and has no effect here", loc_text(r->brief, loc),
                   proto->use_xla_spmd ? "use_xla_spmd" : "single_device");
    MeshDim *dims = NEW_ARRAY(r->brief, MeshDim, proto->n_mesh_dimensions);
    for (size_t i = 0; i < proto->n_mesh_dimensions; i++)
        TRY(read_dimension(r, text_place(place, "mesh_dimensions", i), proto->mesh_dimensions[i],
                           &dims[i]));
    void **slot = map_slot_name(r->brief, &r->meshes, name);
    if (*slot)
        return REFUSE(r->cx, field_loc(place, "name"), "there are two meshes named \"%s\"", name);
    Mesh *mesh = NULL;
    TRY(mesh_new(r->arena, field_loc(place, "global_device_ids"), name, dims,
                 (int)proto->n_mesh_dimensions, proto->global_device_ids,
                 (int64_t)proto->n_global_device_ids, &mesh));
    mesh->index = (int)index;
    *slot = mesh;
    PUSH(r->arena, &r->config->meshes, mesh);
    return STATUS_OK;
}

/* Marks a rank in `taken`, which has MAX_DEVICES entries. */
static Status take_rank(const Reader *r, Loc loc, const char *field, int64_t rank, bool *taken) {
    if (rank < 0 || rank >= MAX_DEVICES)
        return REFUSE(r->cx, loc, "%s has rank %" PRId64 ", but ranks go from 0 to %d", field, rank,
                      MAX_DEVICES - 1);
    if (taken[rank]) return REFUSE(r->cx, loc, "%s has rank %" PRId64 " twice", field, rank);
    taken[rank] = true;
    return STATUS_OK;
}

static Status read_assignment(const Reader *r) {
    const char *field = "device_assignment";
    IntVec *assignment = &r->config->assignment;
    bool *taken = NEW_ARRAY(r->brief, bool, MAX_DEVICES);
    for (size_t i = 0; i < r->proto->n_device_assignment; i++) {
        int64_t rank = r->proto->device_assignment[i];
        TRY(take_rank(r, text_place(&r->file, field, i)->loc, field, rank, taken));
        PUSH(r->arena, assignment, (int)rank);
    }
    for (int i = 0; i < r->config->meshes.n && assignment->n; i++) {
        const Mesh *mesh = r->config->meshes.at[i];
        if (mesh->highest >= assignment->n)
            return REFUSE(r->cx, field_loc(&r->file, field),
                          "%s gives ranks to devices 0 to %d, but the mesh \"%s\" has device %d",
                          field, assignment->n - 1, mesh->name, mesh->highest);
    }
    return STATUS_OK;
}

static Status read_cost(const Reader *r, const TextPlace *costs, const char *field, double value,
                        double *out) {
    *out = value;
    if (value >= 1e-9 && value <= 1e12) return STATUS_OK;
    return REFUSE(r->cx, field_loc(costs, field),
                  "%s is %g, but a cost must be from 1e-9 to 1e12; leave it out for the default",
                  field, value);
}

static Status read_costs(const Reader *r, const TextPlace *owner, const Meshc__Costs *proto,
                         Costs *out) {
    if (!proto) return STATUS_OK;
    const TextPlace *place = text_place(owner, "costs", 0);
#define READ(field)                                                                                \
    if (proto->has_##field) TRY(read_cost(r, place, #field, proto->field, &out->field));
    EACH_COST(READ)
#undef READ
    return STATUS_OK;
}

static Status read_bytes(const Reader *r, const TextPlace *place, const char *field,
                         const char *text, int64_t *bytes) {
    if (!text || parse_size(text, bytes)) return STATUS_OK;
    return REFUSE(r->cx, field_loc(place, field),
                  "%s is \"%s\"; expected a size such as \"512M\" or \"4G\"", field, text);
}

/* Of a host or a domain. Each may be NULL, and then leaves the site's as it is. */
static Status read_resources(const Reader *r, const TextPlace *place, const int64_t *threads,
                             const char *memory, const char *memory_limit, RankSite *site) {
    if (threads && (*threads < 1 || *threads > MAX_THREADS))
        return REFUSE(r->cx, field_loc(place, "threads"),
                      "threads is %" PRId64 ", but a rank has from 1 to %d", *threads, MAX_THREADS);
    if (threads) site->threads = (int)*threads;
    TRY(read_bytes(r, place, "memory", memory, &site->memory));
    return read_bytes(r, place, "memory_limit", memory_limit, &site->memory_limit);
}

/* By rank: whether a host has listed it, and whether a domain has. */
typedef struct {
    bool *on_host, *in_domain;
} Listed;

static Status read_domain(const Reader *r, int host, int index, RankSite site, Listed listed) {
    const Meshc__NumaDomain *proto = r->proto->host[host]->numa[index];
    const TextPlace *place =
        text_place(text_place(&r->file, "host", (size_t)host), "numa", (size_t)index);
    if (!proto->n_ranks) return REFUSE(r->cx, place->loc, "a numa domain needs ranks: [...]");
    if (proto->costs && (proto->costs->has_network_gbps || proto->costs->has_network_latency_us))
        return REFUSE(r->cx, field_loc(place, "costs"),
                      "the ranks of a host share its link, so state the network's costs for the "
                      "host");
    site.domain = index;
    TRY(read_costs(r, place, proto->costs, &site.costs));
    TRY(read_resources(r, place, proto->has_threads ? &proto->threads : NULL, proto->memory,
                       proto->memory_limit, &site));
    for (size_t i = 0; i < proto->n_ranks; i++) {
        const int64_t rank = proto->ranks[i];
        const Loc loc = text_place(place, "ranks", i)->loc;
        TRY(take_rank(r, loc, "numa", rank, listed.in_domain));
        if (!listed.on_host[rank] || config_host(r->config, (int)rank) != host)
            return REFUSE(r->cx, loc, "numa has rank %" PRId64 ", which its host does not list",
                          rank);
        r->config->sites.at[rank] = site;
    }
    return STATUS_OK;
}

static Status read_host(const Reader *r, int index, Listed listed) {
    const Meshc__Host *proto = r->proto->host[index];
    const TextPlace *place = text_place(&r->file, "host", (size_t)index);
    MeshConfig *c = r->config;
    RankSite site = {0};
    if (!proto->n_ranks &&
        (proto->costs || proto->has_threads || proto->memory || proto->memory_limit))
        return REFUSE(r->cx, place->loc, "this host has no ranks; list them as ranks: [0, 1]");
    TRY(read_costs(r, place, proto->costs, &site.costs));
    TRY(read_resources(r, place, proto->has_threads ? &proto->threads : NULL, proto->memory,
                       proto->memory_limit, &site));
    if (index == 0) c->unlisted = site;
    for (size_t i = 0; i < proto->n_ranks; i++) {
        const int64_t rank = proto->ranks[i];
        TRY(take_rank(r, text_place(place, "ranks", i)->loc, "host", rank, listed.on_host));
        while (c->sites.n <= rank) config_add_rank(r->arena, c, 0, site);
        c->host_of_rank.at[rank] = index;
        c->sites.at[rank] = site;
    }
    for (size_t d = 0; d < proto->n_numa; d++) TRY(read_domain(r, index, (int)d, site, listed));
    for (size_t i = 0; proto->n_numa && i < proto->n_ranks; i++)
        if (!listed.in_domain[proto->ranks[i]])
            return REFUSE(r->cx, field_loc(place, "numa"),
                          "rank %" PRId64 " is in no numa domain; list every rank of the host, or "
                          "no domain at all",
                          proto->ranks[i]);
    return STATUS_OK;
}

static Status read_hosts(const Reader *r) {
    const Listed listed = {NEW_ARRAY(r->brief, bool, MAX_DEVICES),
                           NEW_ARRAY(r->brief, bool, MAX_DEVICES)};
    for (size_t h = 0; h < r->proto->n_host; h++) TRY(read_host(r, (int)h, listed));
    for (int rank = 0; rank < r->config->sites.n; rank++)
        if (!listed.on_host[rank])
            return REFUSE(r->cx, field_loc(&r->file, "host"),
                          "rank %d is on no host; list every rank, or no host at all", rank);
    return STATUS_OK;
}

static Status read_place(const Reader *r, size_t index) {
    const Meshc__Place *proto = r->proto->place[index];
    const TextPlace *place = text_place(&r->file, "place", index);
    if (is_blank(proto->nodes) || is_blank(proto->mesh))
        return REFUSE(r->cx, place->loc,
                      "a place rule needs both nodes: \"GLOB\" and mesh: \"NAME\"");
    const Mesh *mesh = map_get_name(&r->meshes, proto->mesh);
    if (!mesh) {
        Nearest nearest = {.typed = proto->mesh};
        for (int i = 0; i < r->config->meshes.n; i++)
            nearest_offer(&nearest, r->config->meshes.at[i]->name);
        return REFUSE(r->cx, field_loc(place, "mesh"), "this file has no mesh named \"%s\"%s",
                      proto->mesh, nearest_hint(r->brief, &nearest));
    }
    PUSH(r->arena, &r->config->place,
         (PlaceRule){arena_strdup(r->arena, proto->nodes), mesh->index, field_loc(place, "nodes")});
    return STATUS_OK;
}

static Status read_shard(const Reader *r, size_t index) {
    const Meshc__Shard *proto = r->proto->shard[index];
    const TextPlace *place = text_place(&r->file, "shard", index);
    ShardRule rule = {.loc = field_loc(place, "tensor"),
                      .specs_loc = field_loc(place, "sharding_specs")};
    if (is_blank(proto->tensor))
        return REFUSE(r->cx, rule.loc, "a shard rule needs tensor: \"GLOB\"");
    if (proto->n_sharding_specs > MAX_RANK)
        return REFUSE(r->cx, rule.specs_loc,
                      "a tensor has at most %d axes, so as many sharding_specs", MAX_RANK);
    rule.tensor = arena_strdup(r->arena, proto->tensor);
    for (size_t i = 0; i < proto->n_sharding_specs; i++) {
        const char *spec = proto->sharding_specs[i];
        bool whole = same_text(spec, UNSHARDED);
        for (size_t j = 0; j < i && !whole; j++)
            if (same_text(spec, proto->sharding_specs[j]))
                return REFUSE(r->cx, text_place(place, "sharding_specs", i)->loc,
                              "the mesh dimension \"%s\" can split only one axis", spec);
        PUSH(r->arena, &rule.specs, whole ? NULL : arena_strdup(r->arena, spec));
    }
    PUSH(r->arena, &r->config->shard, rule);
    return STATUS_OK;
}

static Status unpack(Reader *r, const void *data, size_t length) {
    const char *path = r->config->path, *what = "a mesh configuration";
    const ProtobufCMessageDescriptor *type = &meshc__mesh_config__descriptor;
    ProtobufCMessage *message = NULL;
    FileKind kind = sniff_bytes(data, length);
    if (kind == FILE_TEXT) {
        Text text = decode_source(r->arena, path, data, length);
        TRY(proto_text_read(r->brief, path, text.data, text.length, type, &message, &r->file));
    } else {
        const WireSource source = {
            .path = path, .what = what, .data = data, .length = length, .refuse_unknown = true};
        Status status = wire_read(r->brief, &source, type, &message);
        if (kind != FILE_BINARY && (status != STATUS_OK || length == 0))
            return refuse_file_kind(r->cx, path, kind, "a mesh configuration in protobuf's format");
        TRY(status);
    }
    r->proto = (const Meshc__MeshConfig *)message;
    return STATUS_OK;
}

Status mesh_config_parse(Ctx *cx, const char *path, const void *data, size_t length,
                         MeshConfig **out) {
    Reader r = {.cx = cx, .arena = &cx->arena, .brief = arena_child(&cx->arena)};
    r.config = NEW(r.arena, MeshConfig);
    r.file.loc.file = r.config->path = arena_strdup(r.arena, path);
    TRY(unpack(&r, data, length));
    for (size_t i = 0; i < r.proto->n_mesh; i++) TRY(read_mesh(&r, i));
    for (size_t i = 0; i < r.proto->n_place; i++) TRY(read_place(&r, i));
    for (size_t i = 0; i < r.proto->n_shard; i++) TRY(read_shard(&r, i));
    TRY(read_assignment(&r));
    TRY(read_hosts(&r));
    TRY(read_costs(&r, &r.file, r.proto->costs, &r.config->costs));
    arena_reset(r.brief);
    *out = r.config;
    return STATUS_OK;
}
