package main

import (
	"context"
	"os/signal"
	"syscall"

	"github.com/IBM/sarama"
)

// The sarama copier. It joins no group, and starts at the beginning.
func copySource(brokers []string, name string) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	config := sarama.NewConfig()
	transact(config, name)
	config.Producer.Return.Successes = true
	// By default it gives up within a second, and a failover may take longer.
	config.Producer.Retry.Max = 600
	config.Producer.Transaction.Retry.Max = 600
	producer, err := sarama.NewSyncProducer(brokers, config)
	check(err)
	records := readSource(brokers)
	for count := 0; ; count++ {
		var batch []*sarama.ConsumerMessage
		select {
		case <-running.Done():
			check(producer.Close())
			return
		case first := <-records:
			batch = append(batch, first)
		}
		for len(batch) < cap(records) && len(records) > 0 {
			batch = append(batch, <-records)
		}
		if count%4 == 0 {
			writeCopies(producer, name, batch)
			check(producer.AbortTxn())
		}
		writeCopies(producer, name, batch)
		check(producer.CommitTxn())
	}
}

func readSource(brokers []string) chan *sarama.ConsumerMessage {
	consumer, err := sarama.NewConsumer(brokers, sarama.NewConfig())
	check(err)
	partitions, err := consumer.Partitions("source")
	check(err)
	records := make(chan *sarama.ConsumerMessage, 20)
	for _, partition := range partitions {
		reader, err := consumer.ConsumePartition("source", partition, sarama.OffsetOldest)
		check(err)
		go func() {
			for record := range reader.Messages() {
				records <- record
			}
		}()
	}
	return records
}

func writeCopies(producer sarama.SyncProducer, name string, batch []*sarama.ConsumerMessage) {
	check(producer.BeginTxn())
	var copies []*sarama.ProducerMessage
	for _, record := range batch {
		key, value := sarama.ByteEncoder(record.Key), sarama.ByteEncoder(record.Value)
		copies = append(copies, &sarama.ProducerMessage{Topic: name, Key: key, Value: value})
		check(producer.AddMessageToTxn(record, name, nil))
	}
	send(producer, copies)
}
