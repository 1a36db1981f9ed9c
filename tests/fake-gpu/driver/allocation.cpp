// cuMemAlloc, and the legacy IPC that shares what it returns.
#include "driver/call.hpp"
#include "driver/machine.hpp"
#include "driver/region.hpp"

#include <csignal>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fake_gpu
{

// Allocations start this far into a page, so that they have no more alignment than is promised.
constexpr size_t promised_alignment = 256;

struct Allocation : Region {
    explicit Allocation(size_t bytes)
        : Region("device allocation"), charge(owner->device(), bytes), range(promised_alignment + bytes)
    {
        first_page = range.begin;
        begin = first_page + promised_alignment;
        end = begin + bytes;
        map_garbage(first_page, end - first_page, PROT_NONE);
    }

    ~Allocation() override
    {
        if (physical)
            physical->description().is_freed = true;
    }

    // The driver routes a copy between any two devices, through the host if it must.
    Right right_of(const Context &context, Engine engine) const override
    {
        return &context == owner || engine == Engine::copy ? Right::write : Right::none;
    }

    // Only now does it take a file descriptor.
    void make_shareable()
    {
        const size_t bytes = round_up(end - first_page, page_size());
        auto shareable = std::make_shared<PhysicalMemory>(owner->device(), bytes);
        shareable->fill_from(first_page);
        shareable->map_at(first_page, bytes);
        physical = shareable;
    }

    Charge charge;
    AddressRange range;
};

struct IpcHandle {
    pid_t exporter;
    int fd;
    ino_t inode;
    size_t bytes;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

static ino_t inode_of(int fd)
{
    struct stat status = {};
    return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

struct IpcMapping : Region {
    IpcMapping(const IpcHandle &its_source, std::shared_ptr<PhysicalMemory> memory)
        : Region("IPC mapping"), source(its_source), range(promised_alignment + source.bytes)
    {
        physical = std::move(memory);
        first_page = range.begin;
        begin = first_page + promised_alignment;
        end = begin + source.bytes;
        physical->map_at(first_page, end - first_page);
    }

    Right right_of(const Context &context, Engine /*engine*/) const override
    {
        return &context == owner ? Right::write : Right::none;
    }

    // An exporter's death is nobody's mistake, but nothing promises that the memory survives it.
    void check_backing() const override
    {
        require(!physical->description().is_freed, CUDA_ERROR_ILLEGAL_ADDRESS,
                "the exporter has freed the memory behind an IPC mapping");
        if (kill(source.exporter, 0) != 0)
            refuse(CUDA_ERROR_ILLEGAL_ADDRESS);
    }

    IpcHandle source;
    AddressRange range;
    unsigned long references = 1;
};

static IpcMapping *already_opened(const IpcHandle &source)
{
    for (Region *region : regions_within(0, UINTPTR_MAX)) {
        auto *mapping = dynamic_cast<IpcMapping *>(region);
        if (mapping && mapping->owner == &current_context() && mapping->source.inode == source.inode)
            return mapping;
    }
    return nullptr;
}

static CUdeviceptr open_ipc_handle(const IpcHandle &source)
{
    require(source.exporter != getpid(), CUDA_ERROR_INVALID_CONTEXT, "the handle is of this very process");
    if (IpcMapping *mapping = already_opened(source)) {
        mapping->references++;
        return mapping->begin;
    }

    const std::string path = "/proc/" + std::to_string(source.exporter) + "/fd/" + std::to_string(source.fd);
    struct stat status = {};
    if (stat(path.c_str(), &status) != 0 || status.st_ino != source.inode)
        refuse(CUDA_ERROR_INVALID_HANDLE);
    auto memory = std::make_shared<PhysicalMemory>(Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC)));
    if (!can_reach(current_context().device(), memory->device()))
        refuse(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);

    const auto mapping = std::make_shared<IpcMapping>(source, memory);
    add_region(mapping);
    return mapping->begin;
}

static Allocation &own_allocation(CUdeviceptr address)
{
    auto &allocation = region_starting_at<Allocation>(address, CUDA_ERROR_INVALID_VALUE,
                                                      "that is not a live result of cuMemAlloc");
    allocation.require_current();
    return allocation;
}

} // namespace fake_gpu

using namespace fake_gpu;

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    return call(__func__, in_context, [&] {
        output(free_bytes) = Charge::free_bytes(current_context().device());
        output(total_bytes) = machine.memory;
    });
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    return call(__func__, in_context | unsafe, [&] {
        require_value(address && bytes > 0, "the size is zero, or the pointer null");
        const auto allocation = std::make_shared<Allocation>(bytes);
        add_region(allocation);
        *address = allocation->begin;
    });
}

CUresult cuMemFree(CUdeviceptr address)
{
    return call(__func__, in_context | unsafe | releases, [&] { release(own_allocation(address)); });
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    return call(__func__, in_context, [&] {
        const Region *region = region_at(address);
        if (!region || region->is_host)
            refuse(CUDA_ERROR_NOT_FOUND);
        if (base)
            *base = region->begin;
        if (bytes)
            *bytes = region->end - region->begin;
    });
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    return call(__func__, in_context, [&] {
        const Region *region = region_at(address);
        if (!region)
            refuse(CUDA_ERROR_INVALID_VALUE);
        int &result = output(static_cast<int *>(value));
        if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
            result = region->is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            return;
        }
        require_value(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, "the stand-in lacks that attribute");
        result = region->physical ? region->physical->device() : region->owner->device();
    });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    return call(__func__, in_context, [&] {
        Allocation &allocation = own_allocation(address);
        if (!allocation.physical)
            allocation.make_shareable();
        const int fd = allocation.physical->fd();
        const IpcHandle source{getpid(), fd, inode_of(fd), allocation.end - allocation.begin};
        output(handle) = {};
        memcpy(handle, &source, sizeof source);
    });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    return call(__func__, in_context | unsafe, [&] {
        require_value(address && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
                      "the flags must enable peer access, and the pointer not be null");
        IpcHandle source{};
        memcpy(&source, &handle, sizeof source);
        *address = open_ipc_handle(source);
    });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    return call(__func__, in_context | unsafe | releases, [&] {
        auto &mapping =
            region_starting_at<IpcMapping>(address, CUDA_ERROR_INVALID_VALUE, "that is not an IPC mapping");
        mapping.require_current();
        if (--mapping.references == 0)
            release(mapping);
    });
}
