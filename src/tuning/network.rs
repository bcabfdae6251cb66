//! The host's network cards, with their queues and interrupts.

use std::path::PathBuf;

use super::host::Host;

pub(super) struct Card {
    directory: PathBuf,
}

impl Card {
    /// The cards that are up. Loopback, bridges and bonds have no device.
    pub fn all(host: &Host) -> Vec<Self> {
        let names = host.names("/sys/class/net").into_iter();
        let cards = names.map(|name| Self { directory: format!("/sys/class/net/{name}").into() });
        let is_down =
            |card: &Self| host.value(card.directory.join("operstate")).is_ok_and(|s| s == "down");
        cards
            .filter(|card| host.resolve(card.directory.join("device")).is_ok() && !is_down(card))
            .collect()
    }

    /// `file` in each of the queues whose name starts with `direction`.
    pub fn queue_files(&self, host: &Host, direction: &str, file: &str) -> Vec<PathBuf> {
        let queues = self.directory.join("queues");
        let names = host.names(&queues).into_iter().filter(|name| name.starts_with(direction));
        names.map(|name| queues.join(name).join(file)).collect()
    }

    /// The CPU affinity file of each of the card's active interrupts.
    pub fn interrupt_files(&self, host: &Host) -> Vec<PathBuf> {
        let mut numbers = host.names(self.directory.join("device/msi_irqs"));
        // A virtio card's interrupts belong to the PCI device above it.
        let device = host.resolve(self.directory.join("device")).unwrap_or_default();
        if device.file_name().is_some_and(|name| name.to_string_lossy().starts_with("virtio")) {
            numbers.extend(host.names(device.with_file_name("msi_irqs")));
        }
        let files =
            numbers.iter().map(|n| PathBuf::from(format!("/proc/irq/{n}/smp_affinity_list")));
        files.filter(|file| host.resolve(file).is_ok()).collect()
    }
}
