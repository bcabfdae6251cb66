// The sarama driver. ../../clients.py describes its arguments and output.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/IBM/sarama"
)

func main() {
	action, brokers, topic := os.Args[1], strings.Split(os.Args[2], ","), os.Args[3]
	if action == "copy" {
		copySource(brokers, topic)
		return
	}
	config := sarama.NewConfig()
	var group string
	for _, setting := range os.Args[4:] {
		switch key, value, _ := strings.Cut(setting, "="); {
		case key == "group.id":
			group = value
		case key == "compression.type":
			check(config.Producer.Compression.UnmarshalText([]byte(value)))
		case key == "transactional.id":
			transact(config, value)
		case setting == "auto.offset.reset=earliest":
			config.Consumer.Offsets.Initial = sarama.OffsetOldest
		case setting == "isolation.level=read_committed":
			config.Consumer.IsolationLevel = sarama.ReadCommitted
		case secure(config, key, value):
		default:
			log.Fatalf("this driver cannot set %s", setting)
		}
	}
	if action == "produce" {
		produce(brokers, topic, config)
	} else {
		consume(brokers, topic, group, config)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func transact(config *sarama.Config, id string) {
	config.Producer.Transaction.ID = id
	// sarama demands these three with it.
	config.Producer.Idempotent = true
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Net.MaxOpenRequests = 1
}

func send(producer sarama.SyncProducer, messages []*sarama.ProducerMessage) {
	err := producer.SendMessages(messages)
	if failures, ok := err.(sarama.ProducerErrors); ok {
		err = failures[0] // Together they say only how many there are.
	}
	check(err)
}

func produce(brokers []string, topic string, config *sarama.Config) {
	var messages []*sarama.ProducerMessage
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		key, value, _ := strings.Cut(lines.Text(), ":")
		messages = append(messages, &sarama.ProducerMessage{
			Topic: topic, Key: sarama.StringEncoder(key), Value: sarama.StringEncoder(value),
		})
	}
	check(lines.Err())
	config.Producer.Return.Successes = true // A SyncProducer demands it.
	producer, err := sarama.NewSyncProducer(brokers, config)
	check(err)
	if producer.IsTransactional() {
		check(producer.BeginTxn())
	}
	send(producer, messages)
	if producer.IsTransactional() {
		check(producer.CommitTxn())
	}
	check(producer.Close())
}

func consume(brokers []string, topic, group string, config *sarama.Config) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	member, err := sarama.NewConsumerGroup(brokers, group, config)
	check(err)
	// Consume returns at every rebalance, and leaves it to the application to outlast a dead broker.
	for running.Err() == nil {
		if err := member.Consume(running, []string{topic}, printer{}); err != nil {
			log.Print(err)
		}
	}
	check(member.Close())
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		value := message.Value
		if value == nil {
			value = []byte("NULL")
		}
		fmt.Printf("%d %d %s:%s\n", message.Partition, message.Offset, message.Key, value)
		session.MarkMessage(message, "")
	}
	return nil
}
